"""Starting the app, in this process or in a subprocess for a model from a notebook or script.

`explore` needs a subprocess because Streamlit replaces `__main__` and the signal handlers. It
writes a card, the images and the pickled model to a directory that only this user can read, and
holds a lock on it. The subprocess serves that directory until the lock is released.
"""

import contextlib
import gc
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
import webbrowser
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from shutil import rmtree
from types import SimpleNamespace
from typing import Any

# The imports are lazy so that `run_streamlit` starts the server without waiting for torch.
lazy import numpy as np
lazy import torch
lazy from filelock import BaseFileLock, FileLock
lazy from streamlit.web import cli as streamlit_cli
lazy from torch import Tensor, nn

from cw_core.errors import InputError
from cw_core.locations import APP_ROOT
lazy from cw_core.data.arrays import flatten_labels
lazy from cw_core.engine.model.wrapper import ModelWrapper
lazy from cw_core.engine.validation import describe_channels_last, validate_images
lazy from cw_core.models.accuracy import measure_accuracy
lazy from cw_core.models.card_fields import WEIGHTS_INCLUDED
lazy from cw_core.models.cards import read_card
lazy from cw_core.models.exported import ModelPickler
lazy from cw_core.models.inputs import open_samples
lazy from cw_core.models.registry import APP_MODELS_VARIABLE

MODEL_NAME = "my-model"
LOOPBACK_ADDRESS = "127.0.0.1"
MODEL_FILE, LOCK_FILE = "model.pickle", "lock"
_running_apps: list[App] = []  # keeps an app's lock held if the caller discards the handle


@dataclass(frozen=True, repr=False)
class App:
    """A handle to an app subprocess, which exits on `stop` or when its parent process exits."""

    url: str
    process: subprocess.Popen[bytes]
    lock: BaseFileLock

    def stop(self) -> None:
        self.lock.release()
        self.process.wait()
        rmtree(Path(self.lock.lock_file).parent, ignore_errors=True)

    def __repr__(self) -> str:
        return f"<C&W Explorer at {self.url}>"


def run_streamlit(model_names: Sequence[str], port: int | None, address: str | None) -> None:
    """Run the app in this process until it is interrupted.

    Args:
        model_names: models to offer besides the bundled ones. The first is the default.
        port: the port to listen on. None uses Streamlit's configuration.
        address: the address to bind. None uses Streamlit's configuration.
    """
    if model_names:
        os.environ[APP_MODELS_VARIABLE] = "\n".join(model_names)
    options = {"port": port, "address": address}
    flags = [f"--server.{name}={value}" for name, value in options.items() if value]
    _register_pages_package()
    # Streamlit reads its configuration from .streamlit/ in the script's directory.
    arguments = ["run", str(APP_ROOT / "app.py"), *flags]
    gc.disable()  # until the imports end: they create little garbage, and many objects to traverse
    run_server = streamlit_cli.main
    threading.Thread(target=_preload_library, daemon=True).start()
    run_server(arguments)


def _preload_library() -> None:
    """Import torch and the engine while the browser starts, and not when it opens a page."""
    try:
        import_module("torch")
        import_module("cw_core.attacks.api")
    finally:
        gc.freeze()
        gc.enable()


def _register_pages_package() -> None:
    """Make `import pages` find the app's package, whatever else on `sys.path` has that name."""
    directory = str(APP_ROOT / "pages")
    if set(getattr(sys.modules.get("pages"), "__path__", ())) != {directory}:
        for name in [name for name in sys.modules if name.startswith("pages.")]:
            del sys.modules[name]
        spec = ModuleSpec("pages", None)
        spec.submodule_search_locations = [directory]
        package = module_from_spec(spec)
        del package.__file__  # `inspect` fails on None if it has cached another file for the name
        sys.modules["pages"] = package


def explore(
    model: nn.Module,
    images: Tensor | np.ndarray,
    labels: Tensor | np.ndarray | Sequence[int] | None = None,
    classes: Sequence[str] | None = None,
    *,
    port: int | None = None,
    browser: bool = True,
    wait: bool | None = None,
) -> App:
    """Start the app on a copy of `model`, with `images` as its samples.

    Args:
        model: maps float N×C×H×W in [0, 1] to logits. It is not modified.
        images: N×C×H×W, as floats in [0, 1] or as uint8.
        labels: a class index or name for each image, also as N×1 or one-hot. If given, the
            model's accuracy is shown.
        classes: class names, in the order of the logits.
        port: defaults to an unused port. The app listens on the loopback address only.
        browser: whether to open the app in a browser.
        wait: whether to block until Ctrl-C. Defaults to True in a script and False in a notebook.
    """
    directory = Path(tempfile.mkdtemp(prefix="cw-explorer-"))
    try:
        print(*_write_model_files(directory, model, images, labels, classes), sep="\n")
        app = _start_subprocess(directory, port)
    except BaseException:
        rmtree(directory, ignore_errors=True)
        raise
    _running_apps.append(app)
    if wait is None:
        wait = not (hasattr(sys, "ps1") or sys.flags.interactive or "ipykernel" in sys.modules)
    print(f"C&W Explorer is at {app.url}" + " (Ctrl-C stops it)" * wait, flush=True)
    if browser:
        webbrowser.open(app.url)
    if wait:
        with contextlib.suppress(KeyboardInterrupt):
            app.process.wait()
        app.stop()
    return app


def _write_model_files(
    directory: Path, model: nn.Module, images: Any, labels: Any, classes: Any
) -> list[str]:
    """Validate the arguments of `explore`, and write the samples, the model and its card.

    Return sentences on the labels and the model's accuracy.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    images = validate_images(images)
    if images.shape[1] not in (1, 3):
        raise InputError(
            describe_channels_last(images.shape[1:])
            or f"images must be N×C×H×W with 1 or 3 channels, got {tuple(images.shape)}."
        )
    arrays: dict[str, Any] = {"x_test": (255 * images).round().byte().numpy()}
    if labels is not None:
        values = labels.tolist() if isinstance(labels, Tensor | np.ndarray) else labels
        try:
            label_array = np.asarray(values)
        except ValueError as error:
            raise InputError(f"labels must have one value for each image: {error}") from error
        arrays["y_test"] = flatten_labels(label_array, len(images), "labels")
    np.savez(directory / "images.npz", **arrays)

    classifier = ModelWrapper(model, images[:1], torch.float32)
    class_count = classifier.first_logits.shape[1]
    class_names = list(map(str, range(class_count) if classes is None else classes))
    if len(class_names) != class_count or not all(class_names):
        raise InputError(
            f"classes must have a name for each of the model's {class_count} logits, "
            f"got {sum(map(bool, class_names))}."
        )
    pickle_module = SimpleNamespace(__name__=__name__, Pickler=ModelPickler)
    try:
        torch.save(model, directory / MODEL_FILE, pickle_module)
    except Exception as error:  # pickling runs the user's code
        raise InputError(f"model cannot be pickled for the app's process: {error}") from error

    fields = {
        "description": f"Your {type(model).__name__}.",
        "architecture": f"{__name__}.load_pickled_model",
        "arguments": {"file": str(directory / MODEL_FILE)},
        "weights": WEIGHTS_INCLUDED,
        "input_size": list(images.shape[1:]),
        "classes": class_names,
        "samples": "images.npz",
    }
    (card_path := directory / f"{MODEL_NAME}.json").write_text(json.dumps(fields), encoding="utf-8")
    samples = open_samples(card := read_card(card_path))
    return [*samples.notes, measure_accuracy(card, classifier, samples).summary]


@cache  # the first call precedes `_register_pages_package`, so it can import the caller's `pages`
def load_pickled_model(*, file: str) -> nn.Module:
    """Load the model that `explore` saved. No other file is unpickled with its code."""
    model: nn.Module = torch.load(file, "cpu", weights_only=False)
    return model


def _start_subprocess(directory: Path, port: int | None) -> App:
    """Run `serve_directory` in a subprocess, and return once its server accepts connections."""
    try:
        with socket.create_server((LOOPBACK_ADDRESS, port or 0)) as test_server:
            port = int(test_server.getsockname()[1])
    except (OSError, OverflowError, TypeError) as error:
        raise InputError(f"port {port!r} cannot be used: {error}") from error
    package_parent = str(Path(__file__).parents[1])
    import_paths = [str(Path(path).absolute()) for path in (*sys.path, package_parent)]
    program = (
        f"import sys; sys.path[:] = {import_paths!a}; "
        f"from {__name__} import serve_directory; serve_directory({str(directory)!a}, {port})"
    )
    lock = FileLock(directory / LOCK_FILE, thread_local=False)
    log_path = directory / "log"
    with contextlib.ExitStack() as on_failure, log_path.open("wb") as log:
        on_failure.enter_context(lock)
        process = subprocess.Popen(
            [sys.executable, "-X", "utf8", "-c", program],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        on_failure.callback(process.kill)
        while process.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection((LOOPBACK_ADDRESS, port)):
                on_failure.pop_all()
                return App(f"http://{LOOPBACK_ADDRESS}:{port}/?model={MODEL_NAME}", process, lock)
            time.sleep(0.1)
    raise InputError(f"The app did not start: {log_path.read_text('utf-8', 'replace')[-1000:]}")


def serve_directory(directory: str, port: int) -> None:
    """Run the app on the model that `explore` wrote to `directory`, until its lock is released."""

    def exit_with_parent() -> None:
        # The system releases the lock even if the parent is killed. Waiting on stdin would do the
        # same, but on Windows a pending read hangs the import of SciPy (numpy#24290).
        try:
            FileLock(Path(directory, LOCK_FILE)).acquire(poll_interval=0.2)
        finally:
            rmtree(directory, ignore_errors=True)
            os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    os.environ.update(CW_MODELS=directory, STREAMLIT_SERVER_HEADLESS="true")
    load_pickled_model(file=str(Path(directory, MODEL_FILE)))  # fail before the server listens
    run_streamlit([MODEL_NAME], port, LOOPBACK_ADDRESS)
