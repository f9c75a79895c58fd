"""What makes the loader one of torch's."""

# Under `shmstage run`, importing torch imports this package's modules. So torch comes before any of them has begun.
try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "shmstage.torch needs PyTorch. In the shmstage checkout, run: pip install '.[torch]'", name="torch"
    ) from error
