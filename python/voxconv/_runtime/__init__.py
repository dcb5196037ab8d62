"""The path of a call: keywords -> op -> lower -> steps -> plan -> launch."""
