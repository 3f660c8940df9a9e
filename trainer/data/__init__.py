"""The text and tokens that a model trains on. Flags use these names, so they load no NumPy."""

# The values of the data settings that name no file.
STDLIB = "stdlib"
BYTES = "bytes"
TEXT_COLUMN = "text"
NONE = "none"  # as the text column, JSON is plain text; as the validation set, no name marks a split

END_OF_DOCUMENT = "\0"
