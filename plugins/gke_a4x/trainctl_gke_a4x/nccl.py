"""NCCL's network plugin: its installer, its environment, and A3 Mega's RxDM sidecar."""

from __future__ import annotations

from collections.abc import Iterator

from trainctl import Context, Duration, EnvVar, Piece, Problem, Step, render_template
from trainctl_gke_a4x import layouts
from trainctl_gke_a4x.machines import Hardware
from trainctl_gke_a4x.network import attachment
from trainctl_gke_a4x.options import GkeOptions, PluginSource, changed, gke_options
from trainctl_k8s import InitContainer, Metadata, Sidecar, Volume

_RXDM = "tcpxo-daemon"
_INSTALL = '/scripts/container_entry.sh "$@" && cp -R {folder}/. /target'
_RXDM_PROGRAM = "/fts/entrypoint_rxdm_container.sh"
_RXDM_READY = "/run/health-check"

# Options that mean something only for some machines or sources of the plugin.
_FOR_RXDM = ("rxdm_image", "rxdm_args", "rxdm_probe")
_FOR_APT = ("doca_version", "doca_os", "doca_repository", "gib_version", "gib_repository")


def problems(ctx: Context, hardware: Hardware) -> Iterator[Problem]:
    options = gke_options(ctx.options)
    source = _source(options, hardware)
    if source not in hardware.layouts:
        yield Problem(
            f"{hardware.title} cannot have `nccl_plugin: {source}`; "
            f"choose {' or '.join(hardware.layouts)}"
        )
        return
    idle = (
        *_FOR_RXDM * (not hardware.rxdm),
        *_FOR_APT * (source != "apt"),
        *("nccl_installer_args",) * (source != "pod"),
        *("nccl_image",) * (source != "pod" and not hardware.rxdm),
    )
    for name in changed(options, idle):
        where = f"{hardware.title} with `nccl_plugin: {source}`"
        yield Problem(f"the option {name} has no effect on {where}", "warning")
    if hardware.rxdm:
        yield from _tcpxo_problems(ctx, options, hardware)


def _tcpxo_problems(ctx: Context, options: GkeOptions, hardware: Hardware) -> Iterator[Problem]:
    plugin = _installer(options, hardware)
    partner = layouts.RXDM_FOR_PLUGIN.get(_tag(plugin))
    if not partner and not options.rxdm_image:
        yield Problem(
            f"each TCPXO plugin needs its own release of RxDM, and that of {plugin} is not known; "
            "set the option rxdm_image too"
        )
    elif partner and (tag := _tag(_rxdm_image(options, hardware))) not in (partner, ""):
        yield Problem(
            f"TCPXO {_tag(plugin)} was released with RxDM {partner}, not {tag}", "warning"
        )
    checked = layouts.TCPXO_CHECKED
    if tuned := [n for n, value in ctx.job.env.items() if checked.get(n, value) != value]:
        yield Problem(
            f"`env` changes {', '.join(tuned)} from what TCPXO expects, and its checker ends a "
            "job whose enforced settings differ; keep tuning for other machines off A3 Mega",
            "warning",
        )


def pieces(ctx: Context, hardware: Hardware) -> Iterator[Piece]:
    options = gke_options(ctx.options)
    layout = hardware.layouts[_source(options, hardware)]
    yield from layout.volumes
    if layout.copied_from:
        image = _installer(options, hardware)
        older = layouts.OLDER_INSTALLER_ARGS if hardware.rxdm else {}
        usual = older.get(_tag(image), layouts.INSTALLER_ARGS)
        args = usual if options.nccl_installer_args is None else options.nccl_installer_args
        yield InitContainer(
            name="nccl-plugin-installer",
            image=image,
            command=("/bin/sh", "-c", _INSTALL.format(folder=layout.copied_from), "sh", *args),
            mounts={layout.volumes[0].name: "/target"},
        )
    if hardware.rxdm:
        yield from _rxdm(options, hardware, on_host=attachment(ctx, hardware) == "host")


def _rxdm(options: GkeOptions, hardware: Hardware, *, on_host: bool) -> Iterator[Piece]:
    image = _rxdm_image(options, hardware)
    usual = layouts.OLDER_RXDM_ARGS.get(_tag(image), layouts.RXDM_ARGS)
    args = usual if options.rxdm_args is None else options.rxdm_args
    start = f'chmod 755 {_RXDM_PROGRAM} && exec {_RXDM_PROGRAM} "$@"'
    env, extra = {"LD_LIBRARY_PATH": layouts.DRIVER_LIBRARIES}, {}
    if options.rxdm_probe:
        env["HEALTH_CHECK_LOG_FILE"] = _RXDM_READY
        probe = {"periodSeconds": 2, "timeoutSeconds": 10, "failureThreshold": 150}
        extra["startupProbe"] = {"exec": {"command": ["cat", _RXDM_READY]}, **probe}
    yield Volume("gke-sys", {"hostPath": {"path": "/sys"}})
    yield Volume("gke-proc-sys", {"hostPath": {"path": "/proc/sys"}})
    yield Sidecar(
        name=_RXDM,
        image=image,
        command=("/bin/sh", "-c", start, "sh", *args),
        env=env,
        mounts={
            layouts.DRIVER.name: "/usr/local/nvidia",
            "gke-sys": "/hostsysfs",
            "gke-proc-sys": "/hostprocsysfs",
        },
        privileged=on_host,
        capabilities=("NET_ADMIN", "NET_BIND_SERVICE"),
        extra=extra,
    )
    if not on_host:
        # It asks for no GPU, so unless it is privileged GKE's injector must give it the devices.
        gpus = [f"nvidia{number}" for number in range(hardware.gpus)]
        devices = (*gpus, "nvidiactl", "nvidia-uvm", "dmabuf_import_helper")
        listed = "".join(f"- path: /dev/{device}\n" for device in devices)
        yield Metadata(on="pod", annotations={f"devices.gke.io/container.{_RXDM}": listed})


def environment(ctx: Context, hardware: Hardware) -> Iterator[EnvVar]:
    layout = hardware.layouts[_source(gke_options(ctx.options), hardware)]
    yield EnvVar("LD_LIBRARY_PATH", ":".join(layout.libraries), "prepend")
    yield EnvVar("GLOO_SOCKET_IFNAME", "eth0")
    yield EnvVar("NCCL_DEBUG", hardware.nccl_debug, "default")
    for name, value in layout.env.items():
        yield EnvVar(name, value)


def steps(ctx: Context, hardware: Hardware) -> Iterator[Step]:
    options = gke_options(ctx.options)
    source = _source(options, hardware)
    if source == "apt":
        run = render_template(__package__, "packages.sh.j2", options=options)
        yield Step(name="gke.packages", run=run, bake=True, timeout=Duration(3600))
    exports = {
        "NCCL_SOCKET_IFNAME": hardware.socket_nics.get(attachment(ctx, hardware)),
        "NCCL_TUNER_CONFIG_PATH": _unless_none(options.nccl_tuner_config or hardware.tuner_config),
    }
    run = render_template(
        __package__,
        "nccl_env.sh.j2",
        script=_unless_none(options.nccl_env_script or hardware.layouts[source].script),
        source=source,
        exports={name: value for name, value in exports.items() if value},
    )
    if run:
        yield Step(name="gke.nccl_env", run=run)


def _source(options: GkeOptions, hardware: Hardware) -> PluginSource:
    return options.nccl_plugin or next(iter(hardware.layouts))


def _installer(options: GkeOptions, hardware: Hardware) -> str:
    assert hardware.installer
    return _named(options.nccl_image, hardware.installer)


def _rxdm_image(options: GkeOptions, hardware: Hardware) -> str:
    partner = layouts.RXDM_FOR_PLUGIN.get(_tag(_installer(options, hardware)))
    return _named(options.rxdm_image, f"{layouts.RXDM_IMAGE}:{partner}")


def _named(given: str | None, usual: str) -> str:
    """The image that a tag or a whole name stands for."""
    if given is None:
        return usual
    return given if set(given) & set("/:") else f"{usual.rpartition(':')[0]}:{given}"


def _tag(image: str) -> str:
    return image.partition("@")[0].rpartition("/")[2].partition(":")[2]


def _unless_none(path: str | None) -> str | None:
    return None if path == "none" else path
