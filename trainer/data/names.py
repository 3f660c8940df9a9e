"""The values of the data settings that name no file."""

STDLIB, BYTES = "stdlib", "bytes"
TEXT_COLUMN = "text"
NONE = "none"  # as the text column, JSON is plain text; as the validation set, no name marks a split
