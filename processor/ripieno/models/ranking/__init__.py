"""Pre-ranking, ranking and re-ranking.

`stack` runs `item_filter`, `pre_ranker`, `features` and `stackers`, in that order. `reranker` then applies a
placement's rules.
"""
