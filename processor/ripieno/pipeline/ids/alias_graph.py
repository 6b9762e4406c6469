"""Links between visitor ids and account ids, so that a `forget` deletes all ids of one person."""

from msgspec import Struct

from ripieno.pipeline.ids.deletion_registry import hash_user_id

_MULTIPLE_ACCOUNTS = ""


class AliasGraph(Struct, forbid_unknown_fields=True):
    """Bipartite graph of accounts and the visitors that logged in to them.

    Dicts serve as ordered sets, since the iteration order of a set differs between processes.
    """

    visitors_by_user: dict[str, dict[str, None]] = {}
    """Keyed by account id."""
    users_by_visitor: dict[str, dict[str, None]] = {}
    former_accounts: dict[str, str] = {}
    """By visitor hash, the hash of the account linked before an erasure, or `_MULTIPLE_ACCOUNTS`."""

    def is_account(self, user_id: str) -> bool:
        return user_id in self.visitors_by_user

    def add_link(self, user: str, visitor: str) -> None:
        self.visitors_by_user.setdefault(user, {})[visitor] = None
        self.users_by_visitor.setdefault(visitor, {})[user] = None

    def record_former_link(self, user: str, visitor: str) -> None:
        """Record, in hashes only, that `visitor` was linked to `user`, to detect shared devices later."""
        account_hash, visitor_hash = hash_user_id(user), hash_user_id(visitor)
        self.former_accounts[visitor_hash] = (
            account_hash
            if self.former_accounts.get(visitor_hash, account_hash) == account_hash
            else _MULTIPLE_ACCOUNTS
        )

    def remove_links(self, user: str) -> list[str]:
        """Remove all links of the account `user`, and return the visitors that were linked."""
        visitors = list(self.visitors_by_user.pop(user, ()))
        for visitor in visitors:
            users = self.users_by_visitor[visitor]
            del users[user]
            if users:
                self.record_former_link(user, visitor)
            else:
                del self.users_by_visitor[visitor]
        return visitors

    def delete_linked_ids(self, user_id: str) -> list[str]:
        """Unlink and return all ids that a `forget` of `user_id` deletes, starting with `user_id`.

        An account includes its visitors. A visitor includes its account and that account's other visitors,
        unless it has ever been linked to more than one account.
        """
        accounts = list(self.users_by_visitor.get(user_id, ()))
        for account in accounts:
            self.record_former_link(account, user_id)
        if accounts and self.former_accounts[hash_user_id(user_id)] == _MULTIPLE_ACCOUNTS:
            for account in self.users_by_visitor.pop(user_id):
                del self.visitors_by_user[account][user_id]
            accounts = []
        deleted_ids = [user_id, *accounts]
        for account in (user_id, *accounts):
            for visitor in self.remove_links(account):
                self.record_former_link(account, visitor)
                deleted_ids.append(visitor)
        return list(dict.fromkeys(deleted_ids))
