"""The rules that every manifest passes through, and the catalog of usable images that it becomes."""
