# No size is a multiple of a tile.
m: 333
n: 517
k: 712
