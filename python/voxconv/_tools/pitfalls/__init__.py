"""The bias experiment behind `voxconv pitfalls`. See docs/pitfalls.md."""
