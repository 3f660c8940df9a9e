"""The models that studies train and that answers are rounded to, and what they cost.

Flags use the names and defaults here, so that `--help` need not load the rest.
"""

CLASSIC, SCALED = "classic", "scaled"
ADAMW, MUON = "adamw", "muon"
ADDITION = "addition"
USUAL_OPTIMIZER = {CLASSIC: ADAMW, SCALED: MUON}
USUAL_SCHEDULE = {CLASSIC: "cosine", SCALED: "linear"}
DEFAULT_EVAL_ITERS = 50
FEW_EPOCHS = 4  # up to here a repeated token is nearly as good as a fresh one (Muennighoff et al. 2023)
