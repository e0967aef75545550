"""What can go wrong with files and stores, sorted by who can mend it."""


class InputError(ValueError):
    """A file or an option is wrong. Trying again will not help; the message says what will."""


class StoreError(Exception):
    """The store cannot be read or written."""


class DamagedStoreError(StoreError):
    """A committed file is missing, or is not what was written."""

    def __init__(self, key: str, problem: str, owner: str = "", remedy: str = "") -> None:
        super().__init__(key, problem, owner, remedy)
        self.key = key
        self.problem = problem
        self.owner = owner
        """Whose file it is, such as "shard 3 (march.csv)"."""
        self.remedy = remedy

    def __str__(self) -> str:
        owner = f", of {self.owner}," if self.owner else ""
        return f"The store is damaged: {self.key}{owner} {self.problem}. {self.remedy}".strip()


class ConflictError(StoreError):
    """Another process changed what this one was working from. Starting again is safe."""
