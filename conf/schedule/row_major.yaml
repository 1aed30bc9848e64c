order: row_major
