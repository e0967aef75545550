from tests.service.plant import hook, plant

__all__ = ["hook", "plant"]
