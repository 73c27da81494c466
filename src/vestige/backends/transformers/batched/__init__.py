"""The fast path of an audit: many contexts in one forward call, through an attention function of our own."""
