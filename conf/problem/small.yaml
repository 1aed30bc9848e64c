# Small enough for the emulator to run whole.
m: 256
n: 256
k: 256
