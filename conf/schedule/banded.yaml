order: banded
band_width: 8
