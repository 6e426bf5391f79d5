"""Who the server knows: its users, their teams and their tokens."""

import os
from collections import defaultdict
from collections.abc import Callable

from dibs.control.state.records import Records
from dibs.home import account_name
from dibs.model.errors import NotFound
from dibs.model.people import OWNER_ID, Level, Team, Token, User
from dibs.model.settings import Settings
from dibs.model.text import did_you_mean, quote
from dibs.model.transaction import Changes
from dibs.store.reader import Reader


class Directory:
    def __init__(
        self, reader: Reader, changes: Callable[[], Changes], settings: Callable[[], Settings]
    ) -> None:
        self.owner = User(OWNER_ID, account_name(), Level.ADMIN, unix_user=account_name())
        self.runs_as_root = os.geteuid() == 0
        self.users = Records("user", User, reader, changes)  # by id; the owner is not among them
        self.teams = Records("team", Team, reader, changes)
        self.tokens = Records("token", Token, reader, changes)  # by digest
        # Has the key "USER_ID PROVIDER" once that user has had a job admitted for that provider.
        self.admitted_before = Records("vetted", bool, reader, changes)
        # By Unix account, the id of the last user who was unlinked from it.
        self.unlinked = Records("unlinked", int, reader, changes)
        self._settings = settings
        self._digests_by_repeat_key = {t.repeat_key: t.digest for t in self.tokens.values()}
        self.last_id = OWNER_ID
        self._ids_by_name = dict[str, int]()  # without case
        self._ids_by_account = defaultdict[str | None, set[int]](set)
        for user in self.users.values():
            self._index(user)

    def store(self, user: User) -> None:
        if before := self.users.get(str(user.id)):
            self._ids_by_account[before.unix_user].remove(user.id)
            if before.unix_user and before.unix_user != user.unix_user:
                self.unlinked.put(before.unix_user, user.id)
        self._index(self.users.put(user.id, user))

    def store_token(self, token: Token) -> Token:
        self._digests_by_repeat_key[token.repeat_key] = token.digest
        return self.tokens.put(token.digest, token)

    def token_made_by(self, repeat_key: str) -> Token | None:
        """Returns the token that the request with this key made, if it has been made before."""
        return self.tokens.get(self._digests_by_repeat_key.get(repeat_key, ""))

    def _index(self, user: User) -> None:
        self.last_id = max(self.last_id, user.id)
        self._ids_by_name[user.name.casefold()] = user.id
        self._ids_by_account[user.unix_user].add(user.id)

    def namesake(self, name: str) -> User | None:
        """Returns the user who has this name, in whatever case."""
        if name.casefold() == self.owner.name.casefold():
            return self.owner
        return self.users.get(str(self._ids_by_name.get(name.casefold())))

    def linked_to(self, account: str | None) -> list[User]:
        """Returns the users of a Unix account, disabled ones too, but not the server's own."""
        ids = self._ids_by_account.get(account, set()) if account else set()
        return [self.user(user_id) for user_id in sorted(ids)]

    @property
    def team_mode(self) -> bool:
        return bool(self.users or self._settings().signup_groups)

    def everyone(self) -> list[User]:
        return [self.owner, *sorted(self.users.values(), key=lambda user: user.id)]

    def user(self, user_id: int) -> User:
        found = self.owner if user_id == OWNER_ID else self.users.get(str(user_id))
        if found is None:
            raise NotFound(f"there is no user with the id {user_id}")
        return found

    def named(self, name: str) -> User:
        if (found := self.namesake(name)) and found.name == name:
            return found
        users = {user.name: user for user in self.everyone()}
        if name not in users:
            hint = did_you_mean(name, users) or "; `dibs user list` shows them"
            raise NotFound(f"there is no user {quote(name)}{hint}")
        return users[name]

    def team(self, name: str) -> Team:
        if name not in self.teams:
            hint = did_you_mean(name, self.teams) or "; `dibs team list` shows them"
            raise NotFound(f"there is no team {quote(name)}{hint}")
        return self.teams[name]

    def needs_account(self, user: User) -> bool:
        """Whether the user's jobs must run as a Unix account other than the server's."""
        return self.runs_as_root and user.id != OWNER_ID

    def account_of(self, user: User, settings: Settings) -> str | None:
        """Returns the Unix account that the user's jobs run as, if that is not the server's own."""
        return _account(user, settings) if self.needs_account(user) else None

    def account_on_root_worker(self, user: User, settings: Settings) -> str | None:
        """Returns the user's account on a root worker: None for root, and "" if they have none."""
        if user.id == OWNER_ID and self.runs_as_root:
            return None
        return _account(user, settings) or ""


def _account(user: User, settings: Settings) -> str | None:
    # Nobody chose to have the jobs of a user who lost their link run beside other people's.
    return None if user.lost_link else user.unix_user or settings.default_unix_user
