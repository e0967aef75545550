"""LIFE itself: the solver, denoising, the choice of k, the model and its evaluation."""
