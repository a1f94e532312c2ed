/* A circular, intrusive, doubly linked list. The head is a link too. */
#ifndef FERRY_BASE_LIST_H
#define FERRY_BASE_LIST_H

#include <stdbool.h>
#include <stddef.h>

typedef struct ferry_link {
    struct ferry_link *previous, *next;
} ferry_link;

#define FERRY_OWNER(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))

/* The body may remove the link that it is given, and no other. */
#define FERRY_LIST_EACH(link, head)                                                                \
    for (ferry_link * (link) = (head)->next, *link##_after = (link)->next; (link) != (head);       \
         (link) = link##_after, link##_after = (link)->next)

#define FERRY_EMPTY_LIST(name) ((ferry_link){&(name), &(name)})

static inline void ferry_list_init(ferry_link *link)
{
    link->previous = link->next = link;
}

/* For a head: it has no members. For a member: it is in no list. */
static inline bool ferry_list_empty(const ferry_link *link)
{
    return link->next == link;
}

static inline void ferry_list_push_front(ferry_link *head, ferry_link *link)
{
    link->previous = head;
    link->next = head->next;
    head->next->previous = link;
    head->next = link;
}

static inline void ferry_list_push_back(ferry_link *head, ferry_link *link)
{
    ferry_list_push_front(head->previous, link);
}

static inline void ferry_list_remove(ferry_link *link)
{
    link->previous->next = link->next;
    link->next->previous = link->previous;
    ferry_list_init(link);
}

/* Takes link out of any list that it is in. */
static inline void ferry_list_move_to_back(ferry_link *head, ferry_link *link)
{
    ferry_list_remove(link);
    ferry_list_push_back(head, link);
}

#endif
