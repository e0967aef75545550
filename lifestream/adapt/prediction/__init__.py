"""Predicting in a new state, by a blend of heads that see each row and its state.

`examples` draws the rows and `views` says how heads see them. `learners` fits each kind of head,
`blending` weighs them, and `adapting` corrects the blend for one batch of a state's rows.
`learning` runs all that on held-out states, and gives a `predictor.Predictor`.
"""
