order: column_major
