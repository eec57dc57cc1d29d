"""MCP servers, whose tools cells can call."""
