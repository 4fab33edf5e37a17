"""The settings of the tools that a sampled reply may call. The first three are TRL's."""

# ruff: noqa: RUF009  # `setting` returns a dataclass field, not a shared default

from dataclasses import dataclass

from paddle_post.arguments.groups import setting, side_setting

TOOL_LIMITS = ("max_tool_calling_iterations", "tool_timeout", "tool_concurrency")


@dataclass(kw_only=True)
class ToolOptions:
    tools: list[str] | None = setting(
        None, "Functions that the model may call, each as file.py:function. They run with your rights, in no sandbox."
    )
    environment_factory: str | dict[str, str] | None = setting(
        None,
        "file.py:Class whose public methods are tools, or a table of those from which a row's `environment` picks.",
    )
    max_tool_calling_iterations: int | None = setting(
        None, "The most turns of an episode whose calls are run. Default: as many as its tokens allow."
    )
    tool_timeout: float = side_setting(60.0, "The seconds after which a call is given up, and the model gets an error.")
    tool_concurrency: int = side_setting(
        64, "The episodes of a replica whose calls run at once. With 1, they run in the main thread, as in TRL."
    )

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment_factory)
