"""Factorizations as IR loops, over real matrices in the last two axes. The other axes are a batch.

Every step works on whole matrices under a mask, so no shape changes from one step to the next.
"""
