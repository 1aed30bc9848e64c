"""PTX text to syntax trees."""
