"""Reference models, each a step function and the arrays that it takes."""
