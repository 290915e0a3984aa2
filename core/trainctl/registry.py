"""Find and load plugins, and call their hooks. Nothing else touches pluggy."""

from __future__ import annotations

import fnmatch
import importlib
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import pluggy

from trainctl import hookspecs
from trainctl.config.keys import check_types, keys_of
from trainctl.entry_points import EntryPoint, entry_points
from trainctl.errors import TrainctlError, UsageError, unknown
from trainctl.model.machine import Backend, GpuVendor, Machine
from trainctl.scheduler import Scheduler

T = TypeVar("T")
Registrable = TypeVar("Registrable", Backend, Scheduler, Machine, GpuVendor)

GROUP = "trainctl"
HOOKS = tuple(name for name in vars(hookspecs) if name.startswith("trainctl_"))
_ORDERING_FLAGS = ("tryfirst", "trylast", "wrapper", "hookwrapper")
_REGISTERED_BY = {
    Backend: "trainctl_backends",
    Scheduler: "trainctl_schedulers",
    Machine: "trainctl_machines",
    GpuVendor: "trainctl_gpu_vendors",
}


class Hooks:
    """The hooks of one plugin. Each plugin has a manager of its own, so none affects another."""

    def __init__(self, name: str, *namespaces: object, trusted: bool = False) -> None:
        """`trusted` hooks are trainctl's own, so its tests check them, and not every start."""
        self.name = name
        self._manager = pluggy.PluginManager(GROUP)
        self._manager.add_hookspecs(hookspecs)
        for namespace in reversed(namespaces):  # pluggy calls the last one first.
            if not trusted:
                self._refuse_misspelt(namespace)
            self._manager.register(namespace)
        found = {hook: getattr(self._manager.hook, hook).get_hookimpls() for hook in HOOKS}
        self.implemented = [hook for hook in HOOKS if found[hook]]
        self.warnings = [
            f"plugin {name!r}: `{flag}` on {hook} has no effect on other plugins, since each is "
            "asked alone; place a step or wrapper with `before`, `after` or `replaces`"
            for hook in HOOKS
            for implementation in found[hook]
            for flag in _ORDERING_FLAGS
            if getattr(implementation, flag)
        ]

    def _refuse_misspelt(self, namespace: object) -> None:
        for name in dir(namespace):
            marked = self._manager.parse_hookimpl_opts(namespace, name)
            hook = (marked and marked.get("specname")) or name
            if marked is not None and hook not in HOOKS and not marked.get("optionalhook"):
                raise ValueError(unknown("hook", hook, HOOKS))
            named_as_hook = name.startswith("trainctl_")
            if marked is None and named_as_hook and inspect.isroutine(getattr(namespace, name)):
                raise ValueError(f"{name} lacks the decorator @trainctl.hookimpl")

    def option_classes(self) -> list[type]:
        classes: list[type] = self.call("trainctl_options", (type,))
        for declared in classes:
            keys_of(declared)  # A faulty class then breaks its own plugin alone.
        return classes

    def call(self, hook: str, kinds: tuple[type, ...], **arguments: Any) -> list[Any]:
        """The items that the hook gives, which must be of `kinds`."""
        try:
            answers = getattr(self._manager.hook, hook)(**arguments)
            # What a pluggy wrapper returns takes the place of the list of answers.
            answers = () if answers is None else _as_list(answers)
            items = [item for answer in answers for item in _as_list(answer)]
        except TrainctlError:
            raise
        except Exception as error:
            raise TrainctlError(
                f"plugin {self.name!r} failed in {hook}: {_describe(error)}"
            ) from error
        for item in items:
            if not isinstance(item, kinds):
                expected = " or ".join(kind.__name__ for kind in kinds)
                raise TrainctlError(
                    f"plugin {self.name!r}: {hook} must return a list of {expected}, "
                    f"but gave {item!r:.80}"
                )
        return items


def _as_list(answer: Any) -> list[Any]:
    is_many = isinstance(answer, Iterable) and not isinstance(answer, str | Mapping)
    return list(answer) if is_many else [answer]


def _describe(error: BaseException) -> str:
    """One line in place of a traceback, with the place in the plugin's code."""
    import traceback

    frames = traceback.extract_tb(error.__traceback__)
    inner = [f for f in frames if f.filename != __file__ and not f.filename.startswith("<")]
    inner = [f for f in inner if not {"pluggy", "importlib"} & set(f.filename.split("/"))]
    place = f" ({inner[-1].filename}:{inner[-1].lineno})" if inner else ""
    return f"{type(error).__name__}: {error}{place}"


class Plugin:
    """An installed plugin. It is imported when first needed."""

    def __init__(self, name: str, source: object) -> None:
        """`source` is an entry point, or the object that has the hooks."""
        self.name = name
        self.entry = source if isinstance(source, EntryPoint) else None
        self.error: str | None = None
        self.hooks: Hooks | None = None
        self.registered: list[Any] = []
        self.options: list[type] = []
        self._source = source

    @property
    def package(self) -> str:
        return f"{self.entry.package} {self.entry.version}" if self.entry else "this program"

    @property
    def is_built_in(self) -> bool:
        return self.entry is not None and self.entry.package == "trainctl"

    def __str__(self) -> str:
        return f"plugin {self.name!r} ({self.package})"

    def load(self) -> Plugin:
        if self.hooks is None and self.error is None:
            try:
                source = _imported(self.entry) if self.entry else self._source
                hooks = Hooks(self.name, source, trusted=self.is_built_in)
                found = [hooks.call(hook, (kind,)) for kind, hook in _REGISTERED_BY.items()]
                registered = [item for items in found for item in items]
                for item in () if self.is_built_in else registered:
                    _check_registered(item)
                self.options = hooks.option_classes()
                self.registered = registered
                self.hooks = hooks
            except TrainctlError as error:
                self.error = str(error)
            except (Exception, SystemExit) as error:
                self.error = _describe(error)
        return self


def _check_registered(item: Backend | Scheduler | Machine | GpuVendor) -> None:
    """Every run looks through these, so a faulty one must break its own plugin alone."""
    kind = type(item).__name__
    if isinstance(item, Scheduler):
        if not all(isinstance(getattr(item, key, None), str) for key in ("name", "family")):
            raise TypeError(f"{kind} must set `name` and `family`")
    else:
        try:
            check_types(item)
        except TypeError as error:
            raise TypeError(f"the {kind} {item.name!r}: {error}") from None
    if isinstance(item, Backend) and not item.schedulers:
        raise TypeError(f"the Backend {item.name!r} names no scheduler")
    if not isinstance(item, GpuVendor) and item.options:
        keys_of(item.options)


class Found(Generic[T]):
    """A registered value, and the name of the plugin that registered it."""

    def __init__(self, value: T, plugin: Plugin) -> None:
        self.value = value
        self.plugin = plugin.name
        self.is_built_in = plugin.is_built_in


class _Claim(NamedTuple):
    """A registered value, and the plugin that claims its name."""

    value: Any
    plugin: Plugin


class Registry:
    """The installed plugins, and those in `extra`: modules or objects with hooks, by name."""

    def __init__(self, extra: Mapping[str, object] | None = None) -> None:
        plugins = [Plugin(entry.name, entry) for entry in entry_points(GROUP)]
        plugins += [Plugin(name, value) for name, value in (extra or {}).items()]
        self._plugins = sorted(plugins, key=lambda p: (p.name, p.package))

    def plugins(self) -> list[Plugin]:
        return [plugin.load() for plugin in self._plugins]

    def hooks(self, name: str) -> Hooks:
        named = [plugin for plugin in self._plugins if plugin.name == name]
        if not named:
            known = {plugin.name for plugin in self._plugins}
            raise UsageError(f"{unknown('plugin', name, known)} (is its package installed?)")
        if len(named) > 1 or name == "core":
            packages = ["trainctl itself"] * (name == "core") + [p.package for p in named]
            raise UsageError(
                f"{' and '.join(packages)} both have a plugin named {name!r}; uninstall one"
            )
        plugin = named[0].load()
        if plugin.hooks is None:
            raise UsageError(f"{plugin} is needed, but failed to load: {plugin.error}")
        return plugin.hooks

    def scheduler(self, name: str) -> Scheduler:
        return self.find(Scheduler, name).value  # type: ignore[type-abstract]

    def all(self, kind: type[Registrable]) -> list[Found[Registrable]]:
        return [Found(value, plugin) for value, plugin in _claims(kind, self._plugins)]

    def find(self, kind: type[Registrable], name: str) -> Found[Registrable]:
        what = "GPU vendor" if kind is GpuVendor else kind.__name__.lower()
        claims = self._named(kind, name)
        if len(claims) > 1:
            sides = " and ".join(str(claim.plugin) for claim in claims)
            raise UsageError(f"{sides} both register the {what} {name!r}; uninstall one")
        if not claims:
            message = unknown(what, name, {found.value.name for found in self.all(kind)})
            for plugin in self._plugins:
                message += f"\n{plugin} failed to load: {plugin.error}" if plugin.error else ""
            raise UsageError(message)
        return Found(claims[0].value, claims[0].plugin)

    def _named(self, kind: type, name: str) -> list[_Claim]:
        # Built-in plugins never clash with each other, so a local run need not import the rest.
        likely = [p for p in self._plugins if p.name == name or not p.is_built_in]
        claims = [claim for claim in _claims(kind, likely) if claim.value.name == name]
        if any(claim.plugin.is_built_in for claim in claims):
            return claims
        claims = _claims(kind, self._plugins)
        tests: list[Callable[[Any], bool]] = [lambda value: value.name == name]
        if kind is Machine:
            tests.append(lambda value: name in value.aliases)
            tests.append(lambda value: any(fnmatch.fnmatchcase(name, a) for a in value.aliases))
        return next(filter(None, ([c for c in claims if test(c.value)] for test in tests)), [])


def own_version(registry: Registry) -> str | None:
    """trainctl's version, which came with its entry points. None if it is not installed."""
    return next((p.entry.version for p in registry._plugins if p.entry and p.is_built_in), None)


def _imported(entry: EntryPoint) -> object:
    module, _, inside = entry.target.partition("[")[0].replace(" ", "").partition(":")
    found = importlib.import_module(module)
    return operator.attrgetter(inside)(found) if inside else found


def _claims(kind: type, plugins: Iterable[Plugin]) -> list[_Claim]:
    return [
        _Claim(value, plugin)
        for plugin in plugins
        for value in plugin.load().registered
        if isinstance(value, kind)
    ]
