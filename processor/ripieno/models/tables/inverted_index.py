"""An inverted index from tokens to items, most recently indexed first."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.state import State, aligned_zeros, check_range, per_item

TOKENS_PER_ITEM = 8


class InvertedIndex(State):
    """Stores each token's posting list as a doubly linked list of entries.

    Entry e is token `e % TOKENS_PER_ITEM` of item `e // TOKENS_PER_ITEM`, and entry 0 is the null link.
    """

    def __init__(self, vocabulary_size: int) -> None:
        self.tokens = per_item(np.uint16, TOKENS_PER_ITEM)
        """Each item's tokens, which are numbered from 1, zero-padded."""
        self.next_entries = per_item(np.uint32, TOKENS_PER_ITEM)
        self.previous_entries = per_item(np.uint32, TOKENS_PER_ITEM)
        self.heads = aligned_zeros(np.uint32, vocabulary_size)
        self.posting_counts = aligned_zeros(np.int32, vocabulary_size)
        self.item_count = 0
        """The number of items with at least one token."""

    def validate(self, user_capacity: int, item_capacity: int) -> None:
        super().validate(user_capacity, item_capacity)
        max_entry = max(self.next_entries.max(), self.previous_entries.max(), self.heads.max())
        entry_limit = (item_capacity - 1) * TOKENS_PER_ITEM
        check_range(max_entry < entry_limit, "a link in InvertedIndex", f"below {entry_limit}", max_entry)
        max_token, token_limit = self.tokens.max(), len(self.heads)
        check_range(max_token < token_limit, "InvertedIndex.tokens", f"below {token_limit}", max_token)

    def drop_items(self, dropped: np.ndarray) -> None:
        for item in np.flatnonzero(dropped & (self.tokens[:, 0] > 0)).tolist():
            self.set_tokens(item, [])

    def set_tokens(self, item: int, tokens: list[int]) -> None:
        """Index `item` under the first `TOKENS_PER_ITEM` distinct `tokens`, replacing its previous ones.

        If its tokens are unchanged, the item keeps its position in the posting lists.
        """
        padded_tokens = np.array(
            [*dict.fromkeys(tokens), *[0] * TOKENS_PER_ITEM][:TOKENS_PER_ITEM], np.uint16
        )
        if (padded_tokens != self.tokens[item]).any():
            self._relink_tokens(item, padded_tokens)

    @kernel
    def read_postings(self, token: int, out: np.ndarray) -> int:
        """Write up to `len(out)` items with `token` to `out`, newest first, and return their count."""
        entry, count = self.heads[token], 0
        while entry and count < len(out):
            out[count] = entry // TOKENS_PER_ITEM
            entry = self.next_entries[entry // TOKENS_PER_ITEM, entry % TOKENS_PER_ITEM]
            count += 1
        return count

    @kernel
    def _relink_tokens(self, item: int, tokens: np.ndarray) -> None:
        """Unlink the entries of `item`, and insert them at the heads of the posting lists of `tokens`."""
        next_entries, previous_entries = self.next_entries.reshape(-1), self.previous_entries.reshape(-1)
        self.item_count += (tokens[0] > 0) * 1 - (self.tokens[item, 0] > 0)
        for index, token in enumerate(tokens):
            entry, old_token = item * TOKENS_PER_ITEM + index, self.tokens[item, index]
            if old_token:
                if previous_entries[entry]:
                    next_entries[previous_entries[entry]] = next_entries[entry]
                else:
                    self.heads[old_token] = next_entries[entry]
                previous_entries[next_entries[entry]] = previous_entries[entry] * (next_entries[entry] > 0)
                self.posting_counts[old_token] -= 1
            self.tokens[item, index] = token
            next_entries[entry] = self.heads[token]
            previous_entries[entry] = 0
            if token:
                previous_entries[next_entries[entry]] = entry * (next_entries[entry] > 0)
                self.heads[token] = entry
                self.posting_counts[token] += 1
