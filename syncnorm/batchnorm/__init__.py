"""The synchronized layer."""

from syncnorm import migration

migration.restore_old_modules()
