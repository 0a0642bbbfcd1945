"""A task, and what became of its reply."""

from typing import TYPE_CHECKING

from autokernel.cli.console import plain
from autokernel.cli.views.printing import print_json

if TYPE_CHECKING:
    from autokernel.pipeline.tasks import Next


def show(found: "Next", as_json: bool) -> None:
    if as_json:
        return print_json(**found.model_dump())
    if task := found.task:
        print(f"Task {task.id}, for the {task.role}\n\n===== System prompt {task.system_id} =====")
        print("(as before)" if task.system is None else plain(task.system))
        print(f"\n===== Prompt =====\n{plain(task.prompt)}\n===== End =====")
    print(plain(found.message))


def show_receipt(task: str, message: str, as_json: bool) -> None:
    if as_json:
        return print_json(id=task, message=message)
    print(plain(message))
