"""The benchmarks that produce the figures in docs/accuracy.md, speed.md and scaling.md."""
