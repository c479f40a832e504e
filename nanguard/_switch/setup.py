"""What one `enable` was given: the options, and which functions they are for."""

from nanguard import _settings
from nanguard._options import Options
from nanguard._runners.unmatched import NameFilter, UnmatchedGlobs


class Setup:
    def __init__(self, options: Options) -> None:
        self.options, self.unmatched = options, UnmatchedGlobs(options)
        self.only, self._exclude = NameFilter(_settings.ONLY), NameFilter(_settings.EXCLUDE)

    def covers(self, name: str) -> bool:
        is_excluded = self._exclude.match(name)
        return (self.only.match(name) or not self.only.globs) and not is_excluded

    def warn_of_unmatched_globs(self) -> None:
        for globs in (self.unmatched, self.only, self._exclude):
            globs.warn(self.options)
