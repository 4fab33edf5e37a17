"""The schemas of the tools that a run's prompts offer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from paddle_post.data.conversation import InvalidRow, TemplateInputs

ENVIRONMENT = "environment"  # the column that picks one of several environments


class OfferedTools(NamedTuple):
    schemas: dict[str | None, list[dict[str, Any]]]  # by the name of an environment, or under None for every row
    reset_fields: dict[str | None, list[str]]  # for each environment, the names that its `reset` mentions

    @property
    def has_environments(self) -> bool:
        return bool(self.reset_fields)

    def read_by_reset(self, row: Mapping[str, Any]) -> list[str]:
        return self.reset_fields.get(None) or self.reset_fields.get(str(row.get(ENVIRONMENT)), [])

    def environment_of(self, columns: Mapping[str, Any]) -> str | None:
        if None in self.schemas:
            return None
        if (name := str(columns.get(ENVIRONMENT))) not in self.schemas:
            found = (
                f"the row's {ENVIRONMENT} is {name[:80]!r}"
                if ENVIRONMENT in columns
                else "the row names no environment"
            )
            raise InvalidRow(f"{found}. Set its '{ENVIRONMENT}' to one of {', '.join(map(str, self.schemas))}")
        return name

    def added_to(self, context: TemplateInputs, columns: Mapping[str, Any]) -> TemplateInputs:
        """They replace any tools that the row lists, since only they can be called."""
        return context._replace(tools=self.schemas[self.environment_of(columns)] or None)
