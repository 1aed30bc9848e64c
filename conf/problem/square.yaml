# The usual yardstick: bound by arithmetic.
m: 4096
n: 4096
k: 4096
