"""Files to facts: each case is read once, and reduced to what the rules need to know."""
