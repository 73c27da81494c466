"""The engines that an audit can run on. Each is one folder."""
