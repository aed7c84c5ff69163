"""What is optimised: presets, advantages and losses."""
