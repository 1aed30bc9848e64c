# Few output tiles and a long K: where split-K pays.
m: 64
n: 1024
k: 16384
