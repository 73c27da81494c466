"""What an audit is asked to do: the study, its presets and its registration. No torch here."""
