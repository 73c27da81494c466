"""The base of every stored type."""

from pydantic import BaseModel, ConfigDict


class Stored(BaseModel):
    """Files that users keep hold these. Add fields only with a default, and never change a default or a meaning."""

    model_config = ConfigDict(frozen=True)
