"""Feature generators. `hybrid.generator` can name any module here that defines `Generator`.

The constructor receives the `Hybrid`. `forward` maps conditions `(n, model.condition_width)` to
synthetic features `(n, model.width)`, and draws its own noise.
"""
