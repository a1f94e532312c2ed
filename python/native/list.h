/* A circular, intrusive list. The head is a node too, and an unlinked node points to itself. */
#ifndef NATIVE_LIST_H
#define NATIVE_LIST_H

#include <stdbool.h>
#include <stddef.h>

typedef struct list_node {
    struct list_node *previous, *next;
} list_node;

#define LIST_ITEM(node, type, member) ((type *)((char *)(node)-offsetof(type, member)))

static inline void list_init(list_node *node)
{
    node->previous = node->next = node;
}

static inline bool list_is_empty(const list_node *head)
{
    return head->next == head;
}

static inline void list_remove(list_node *node)
{
    node->previous->next = node->next;
    node->next->previous = node->previous;
    list_init(node);
}

/* Takes node off any list that it is on. */
static inline void list_move_to_end(list_node *head, list_node *node)
{
    list_remove(node);
    node->previous = head->previous;
    node->next = head;
    head->previous->next = node;
    head->previous = node;
}

#endif
