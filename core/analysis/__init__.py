"""From a table to every fit, and from those to advice: the public verbs, and what they say."""
