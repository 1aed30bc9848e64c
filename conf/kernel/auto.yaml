# The best kernel that takes the problem and the settings. `tilesweep kernels` explains the choice.
# Each registered kernel is also an option of this group.
name: auto
