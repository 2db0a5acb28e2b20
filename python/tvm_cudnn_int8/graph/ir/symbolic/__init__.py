"""Stand-ins for numbers and arrays that depend on sizes which only a call tells.

Ops and passes use them as they use the real ones. What would need a size's value raises Decline,
so code that was not written with them in mind leaves its node to TVM, or skips its rewrite.
"""
