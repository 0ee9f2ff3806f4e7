"""LeRobot datasets as tensordicts and replay buffers."""
