"""Rewrites a loop over microbatches so that its layers run in stages."""
