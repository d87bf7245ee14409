"""The fields of each system's config, and the values that they may take."""

from jaxwir.schemas import e2e, mec, study, uav

SCHEMAS = {"e2e": e2e.SCHEMA, "uav": uav.SCHEMA, "mec": mec.SCHEMA, "study": study.SCHEMA}
