"""The CUDA kernels' planner and launch code, for a GPU or for the emulator."""
