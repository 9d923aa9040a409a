"""The layout, navigation, lessons and report rendering that all pages share."""
