"""Keeps one rule: what a private run returns, or stores outside ``secret/``, is covered
by the ε that it reports.

`guard.py` sees every call and enters it in the ledger. The other modules each answer
one question: what a round costs, whether sampling may be claimed, which columns may be
published, where the noise buffers are, and what the ε means.
"""
