"""CommonGen: one everyday sentence from three to five concepts."""
