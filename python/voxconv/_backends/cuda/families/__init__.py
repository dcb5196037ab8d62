"""One class for each family of kernels: what it takes, how it is fed, and its likely time."""
