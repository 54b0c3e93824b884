"""`otel-train stack`: the repository's deploy/ and dashboards/, for those who installed with pip."""

from pathlib import Path

import click

_PACKAGE = Path(__file__).parent.parent


def write_stack(folder: Path) -> None:
    packed = _PACKAGE / "_stack"
    source = packed if packed.exists() else _PACKAGE.parent  # An editable install has the checkout's.
    files = [*source.glob("deploy/**/*.yaml"), *source.glob("dashboards/*.json")]
    copies = {folder / path.relative_to(source): path.read_bytes() for path in files}
    if changed := [path for path, content in copies.items() if path.exists() and path.read_bytes() != content]:
        raise click.ClickException(f"{changed[0]} exists and differs, so nothing was written. Choose another folder.")
    for path, content in copies.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        # The containers run as users of their own, whatever the umask here.
        path.chmod(0o644)
        if path.parent != folder:
            path.parent.chmod(0o755)
    click.echo(
        f"Wrote the stack to {folder}. Start it and send a run there:\n\n"
        f"  docker compose -f {folder / 'deploy' / 'compose.yaml'} up -d\n"
        "  OTEL_TRAIN=1 OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4318 python train.py\n\n"
        "Grafana is then at http://localhost:3000, and Jaeger at http://localhost:16686."
    )
