"""The forecast, by which every command answers. docs/forecasts.md gives its method and its evidence."""
