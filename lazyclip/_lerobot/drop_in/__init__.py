"""`LeRobotDataset`: LeRobot's class, read by lazyclip. Its modules import LeRobot."""
